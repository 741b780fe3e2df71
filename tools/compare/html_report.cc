#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tools/compare/reports.h"

namespace gradwire {
namespace {

using Steps = std::vector<Comparison::Step>;

constexpr char kHead[] = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Gradwire: local and distributed training</title>
<style>
:root { color-scheme: light dark; --local: #2f7ed8; --distributed: #e07b00; --bad: #d23b3b }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 760px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.8em 0 .4em }
code { overflow-wrap: anywhere }
.verdict { padding: .7em 1em; border-left: 5px solid #2e9e56; background: #2e9e561c }
.verdict.fail { border-color: var(--bad); background: #d23b3b1c }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2em .6em; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left }
.over { color: var(--bad); font-weight: 600 }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 } .limit { stroke: var(--bad); stroke-dasharray: 4 4 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
.local { color: var(--local) } .distributed { color: var(--distributed) }
.local polyline { stroke-width: 4 } .distributed polyline { stroke-dasharray: 7 5 }
</style>
<h1>Local and distributed training</h1>
)";

std::string Escape(const std::string& text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
}

// 1, 2 or 5 times a power of ten, which cuts `range` into at most `parts`.
double TickSize(double range, int parts) {
  const double power = std::pow(10, std::floor(std::log10(range / parts)));
  for (const int factor : {1, 2, 5}) {
    if (range / (factor * power) <= parts) return factor * power;
  }
  return 10 * power;
}

// A plot of some figure against the step.
class Chart {
 public:
  // The vertical axis covers [low, high], with ticks at least `min_tick` apart.
  Chart(const Steps& steps, double low, double high, double min_tick,
        const std::function<std::string(double)>& label)
      : steps_(steps) {
    const double tick =
        std::max(min_tick, TickSize(std::max({high - low, std::abs(high) * 1e-4, 1e-9}), 6));
    low_ = std::floor(low / tick) * tick;
    const int ticks = std::floor((high - low_) / tick) + 1;
    high_ = low_ + ticks * tick;
    for (int i = 0; i <= ticks; ++i) {
      Rule(low_ + i * tick, "grid");
      Text(kLeft - 8, Y(low_ + i * tick) + 4, "end", label(low_ + i * tick));
    }
    const double stride = std::max(1.0, TickSize(steps.back().step - steps.front().step + 1, 10));
    for (const Comparison::Step& step : steps) {
      if (std::fmod(step.step, stride) == 0)
        Text(X(step), kBottom + 18, "middle", absl::StrCat(step.step));
    }
    Text((kLeft + kRight) / 2.0, kBottom + 36, "middle", "step");
  }

  void Rule(double y, const char* style) {
    absl::StrAppendFormat(&body_, R"(<line class="%s" x1="%d" x2="%d" y1="%.1f" y2="%.1f"/>)",
                          style, kLeft, kRight, Y(y), Y(y));
  }

  // A value below the axis is drawn on it, and one that is not finite is left out.
  void Curve(const char* style, const std::function<double(const Comparison::Step&)>& value) {
    std::string points, dots;
    for (const Comparison::Step& step : steps_) {
      const double y = Y(std::max(value(step), low_));
      if (!std::isfinite(y)) continue;
      absl::StrAppendFormat(&points, "%.1f,%.1f ", X(step), y);
      if (steps_.size() <= 50)
        absl::StrAppendFormat(&dots, R"(<circle cx="%.1f" cy="%.1f" r="3.5"/>)", X(step), y);
    }
    absl::StrAppendFormat(&body_, R"(<g class="%s"><polyline points="%s"/>%s</g>)", style, points,
                          dots);
  }

  std::string Svg(const char* title) const {
    return absl::StrFormat("<svg viewBox=\"0 0 760 %d\" role=\"img\" aria-label=\"%s\">%s</svg>\n",
                           kBottom + 42, title, body_);
  }

 private:
  static constexpr int kLeft = 64, kRight = 745, kTop = 10, kBottom = 220;

  double X(const Comparison::Step& step) const {
    const double first = steps_.front().step, span = std::max(1.0, steps_.back().step - first);
    return kLeft + (kRight - kLeft) * (step.step - first) / span;
  }
  double Y(double y) const { return kBottom - (kBottom - kTop) * (y - low_) / (high_ - low_); }

  void Text(double x, double y, const char* anchor, const std::string& text) {
    absl::StrAppendFormat(&body_, R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y,
                          anchor, text);
  }

  const Steps& steps_;
  double low_, high_;
  std::string body_;
};

// Of the finite values, or of 0 if there are none.
std::pair<double, double> Range(std::vector<double> values) {
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  if (values.empty()) return {0, 0};
  const auto [low, high] = std::minmax_element(values.begin(), values.end());
  return {*low, *high};
}

std::string LossChart(const Steps& steps) {
  std::vector<double> losses;
  for (const Comparison::Step& step : steps)
    losses.insert(losses.end(), {step.local, step.distributed});
  const auto [low, high] = Range(losses);
  Chart chart(steps, low, high, 0, [](double y) { return absl::StrCat(y); });
  chart.Curve("local", [](const Comparison::Step& step) { return step.local; });
  chart.Curve("distributed", [](const Comparison::Step& step) { return step.distributed; });
  return chart.Svg("Loss by step");
}

std::string DifferenceChart(const Comparison& comparison) {
  std::vector<double> exponents = {-8, std::log10(comparison.delta)};
  for (const Comparison::Step& step : comparison.steps)
    exponents.push_back(std::log10(step.difference));
  const auto [low, high] = Range(exponents);
  Chart chart(comparison.steps, low, high, 1,
              [](double y) { return absl::StrFormat("1e%.0f", y); });
  if (comparison.delta > 0) chart.Rule(std::log10(comparison.delta), "limit");
  chart.Curve("difference",
              [](const Comparison::Step& step) { return std::log10(step.difference); });
  return chart.Svg("Difference in loss by step");
}

std::string DifferenceCell(double difference, double delta) {
  return absl::StrFormat("<td%s>%.1e\n", difference > delta ? " class=\"over\"" : "", difference);
}

}  // namespace

std::string HtmlReport(const Comparison& comparison, const std::string& command) {
  std::string page = kHead;
  const bool has_losses = !comparison.steps.empty();
  absl::StrAppendFormat(
      &page,
      "<p><code>%s</code></p>\n<p class=\"verdict%s\"><b>%s.</b><br>The largest difference is "
      "%s%.1e in the weights, in <code>%s</code>.</p>\n",
      Escape(command), comparison.passed() ? "" : " fail", Verdict(comparison),
      has_losses ? absl::StrFormat("%.1e in the loss, at step %d, and ",
                                   comparison.worst_step().difference, comparison.worst_step().step)
                 : "",
      comparison.worst_tensor().difference, Escape(comparison.worst_tensor().name));
  if (has_losses) {
    absl::StrAppend(
        &page,
        "<h2>Loss</h2>\n<p><b class=\"local\">&#9473;&#9473; local</b> &emsp;"
        "<b class=\"distributed\">&#9549;&#9549; distributed</b></p>\n",
        LossChart(comparison.steps),
        "<h2>Difference in loss</h2>\n<p>The dashed line is the limit. Equal losses are "
        "drawn on the axis.</p>\n",
        DifferenceChart(comparison));
  }

  page += "<h2>Final weights</h2>\n<table><tr><th>Tensor<th>Shape<th>Largest difference\n";
  for (const Comparison::Weights& tensor : comparison.tensors) {
    absl::StrAppend(&page, "<tr><td>", Escape(tensor.name), "<td>", FormatShape(tensor.shape),
                    DifferenceCell(tensor.difference, comparison.delta));
  }
  if (!has_losses) return page + "</table>\n</html>\n";
  page += "</table>\n<h2>Steps</h2>\n<table><tr><th>Step<th>Local<th>Distributed<th>Difference\n";
  for (const Comparison::Step& step : comparison.steps) {
    absl::StrAppendFormat(&page, "<tr><td>%d<td>%.7f<td>%.7f%s", step.step, step.local,
                          step.distributed, DifferenceCell(step.difference, comparison.delta));
  }
  return page + "</table>\n</html>\n";
}

}  // namespace gradwire
