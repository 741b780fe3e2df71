// Owns, fills and reads the descriptors of cuDNN's graph API.

#pragma once

#include <cudnn.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "common/base/status.h"

namespace gradwire::cuda {

// Like ToStatus, but UNIMPLEMENTED if cuDNN does not support what was asked. An installation that
// lacks a library, or whose driver is too old, gives FAILED_PRECONDITION.
absl::Status GraphStatus(cudnnStatus_t code, const char* call);

// Copies share one descriptor. Errors are those of GraphStatus.
class Descriptor {
 public:
  // A name and its values. It points to the values, so it belongs in the call to Create.
  struct Attribute {
    using Name = cudnnBackendAttributeName_t;
    template <typename T>
    Attribute(Name name, cudnnBackendAttributeType_t type, const T& value)
        : name(name), type(type), values(&value) {}
    Attribute(Name name, absl::Span<const int64_t> list)
        : name(name), type(CUDNN_TYPE_INT64), count(list.size()), values(list.data()) {}
    Attribute(Name name, absl::Span<void* const> list)
        : name(name), type(CUDNN_TYPE_VOID_PTR), count(list.size()), values(list.data()) {}
    Attribute(Name name, const Descriptor& other)
        : name(name),
          type(CUDNN_TYPE_BACKEND_DESCRIPTOR),
          values(&other.state_->raw),
          source(&other) {}

    Name name;
    cudnnBackendAttributeType_t type;
    int64_t count = 1;
    const void* values;
    const Descriptor* source = nullptr;
  };

  // Returns a finalized descriptor.
  static absl::StatusOr<Descriptor> Create(cudnnBackendDescriptorType_t type,
                                           std::initializer_list<Attribute> attributes);

  // Null if the object was default-constructed.
  cudnnBackendDescriptor_t get() const { return state_ ? state_->raw : nullptr; }

  // Returns the attribute's values, up to `most` of them. T must be the C type of `type`.
  template <typename T>
  absl::StatusOr<std::vector<T>> List(Attribute::Name name, cudnnBackendAttributeType_t type,
                                      int64_t most) const {
    std::vector<T> values(most);
    GW_ASSIGN_OR_RETURN(const int64_t count, Read(name, type, most, values.data()));
    values.resize(std::min(count, most));
    return values;
  }

  // Returns an attribute that has one value.
  template <typename T = int64_t>
  absl::StatusOr<T> Value(Attribute::Name name,
                          cudnnBackendAttributeType_t type = CUDNN_TYPE_INT64) const {
    T value{};
    GW_RETURN_IF_ERROR(Read(name, type, 1, &value).status());
    return value;
  }

  // Returns an upper bound on the number of descriptors that the attribute holds.
  absl::StatusOr<int64_t> CountChildren(Attribute::Name name) const;
  // Returns the descriptors that the attribute holds, up to `most` of them.
  absl::StatusOr<std::vector<Descriptor>> Children(Attribute::Name name,
                                                   cudnnBackendDescriptorType_t type,
                                                   int64_t most) const;

 private:
  struct State {
    ~State() { cudnnBackendDestroyDescriptor(raw); }

    cudnnBackendDescriptor_t raw = nullptr;
    // Keeps alive the descriptors that this one was made or read from, since it may point to them.
    std::vector<std::shared_ptr<State>> sources;
  };

  static absl::StatusOr<Descriptor> CreateEmpty(cudnnBackendDescriptorType_t type);
  absl::StatusOr<int64_t> Read(Attribute::Name name, cudnnBackendAttributeType_t type, int64_t most,
                               void* values) const;

  std::shared_ptr<State> state_;
};

}  // namespace gradwire::cuda
