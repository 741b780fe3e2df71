#include "trainer/client/initial_pages.h"

#include "common/rows/row_page.h"

namespace gradwire {

PageSource InitialPages(const StoreContents& contents, bool with_tensors,
                        const v1::PserverProgram& partition) {
  std::vector<Page> pages;
  for (const v1::Block& block : partition.blocks()) {
    if (with_tensors) pages.push_back(BorrowPlane(block, 0, contents.tensors[block.tensor()]));
  }
  for (const Rows& rows : contents.rows) {
    TableContents table{{}, rows.ids, rows.values};
    table.header.set_table(rows.table);
    table.header.set_weights(true);
    for (Page& page : CutIntoPages(table, partition)) {
      if (page.header.rows().count() > 0) pages.push_back(std::move(page));
    }
  }
  return PagesOf(std::move(pages));
}

}  // namespace gradwire
