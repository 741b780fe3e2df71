#pragma once

#include <string>

#include "common/transport/certificates.h"

namespace gradwire {

// Makes an authority, and a certificate from it for kAnyHostName, with P-256 keys that follow from
// the job's key alone. So the processes of a job trust each other's, and nobody else's. They are
// valid from 1970 on and never expire, so the machines' clocks need not agree.
TlsIdentity DeriveIdentity(const std::string& job_key);

}  // namespace gradwire
