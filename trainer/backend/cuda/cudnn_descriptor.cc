#include "trainer/backend/cuda/cudnn_descriptor.h"

#include "trainer/backend/cuda/status.h"

namespace gradwire::cuda {

absl::Status GraphStatus(cudnnStatus_t code, const char* call) {
  absl::Status status = ToStatus(code, call);
  switch (code) {
    case CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED:
    case CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH:
    case CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE:
    case CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING:
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER:
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART:
      return Refused(status.message());
    default:
      if (CUDNN_STATUS_CATEGORY(code) != CUDNN_STATUS_NOT_SUPPORTED) return status;
      return absl::UnimplementedError(status.message());
  }
}

absl::StatusOr<Descriptor> Descriptor::CreateEmpty(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t raw = nullptr;
  GW_RETURN_IF_ERROR(
      GraphStatus(cudnnBackendCreateDescriptor(type, &raw), "cudnnBackendCreateDescriptor"));
  Descriptor descriptor;
  descriptor.state_ = std::make_shared<State>();
  descriptor.state_->raw = raw;
  return descriptor;
}

absl::StatusOr<Descriptor> Descriptor::Create(cudnnBackendDescriptorType_t type,
                                              std::initializer_list<Attribute> attributes) {
  GW_ASSIGN_OR_RETURN(Descriptor descriptor, CreateEmpty(type));
  for (const Attribute& a : attributes) {
    const absl::Status status =
        GraphStatus(cudnnBackendSetAttribute(descriptor.get(), a.name, a.type, a.count, a.values),
                    "cudnnBackendSetAttribute");
    if (!status.ok()) return Annotate(status, absl::StrCat("attribute ", a.name));
    if (a.source != nullptr) descriptor.state_->sources.push_back(a.source->state_);
  }
  const absl::Status status =
      GraphStatus(cudnnBackendFinalize(descriptor.get()), "cudnnBackendFinalize");
  if (!status.ok()) return Annotate(status, absl::StrCat("descriptor type ", type));
  return descriptor;
}

absl::StatusOr<int64_t> Descriptor::Read(Attribute::Name name, cudnnBackendAttributeType_t type,
                                         int64_t most, void* values) const {
  int64_t count = 0;
  const absl::Status status =
      GraphStatus(cudnnBackendGetAttribute(get(), name, type, most, &count, values),
                  "cudnnBackendGetAttribute");
  if (!status.ok()) return Annotate(status, absl::StrCat("attribute ", name));
  return count;
}

absl::StatusOr<int64_t> Descriptor::CountChildren(Attribute::Name name) const {
  return Read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
}

absl::StatusOr<std::vector<Descriptor>> Descriptor::Children(Attribute::Name name,
                                                             cudnnBackendDescriptorType_t type,
                                                             int64_t most) const {
  // cuDNN fills descriptors that the caller has created.
  std::vector<Descriptor> children(most);
  std::vector<cudnnBackendDescriptor_t> raw;
  for (Descriptor& child : children) {
    GW_ASSIGN_OR_RETURN(child, CreateEmpty(type));
    child.state_->sources.push_back(state_);
    raw.push_back(child.get());
  }
  if (most == 0) return children;
  GW_ASSIGN_OR_RETURN(const int64_t count,
                      Read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, raw.data()));
  children.resize(std::min(count, most));
  return children;
}

}  // namespace gradwire::cuda
