// The signals that ask a process to stop: SIGTERM, SIGINT, and SIGHUP unless nohup has it ignored.

#pragma once

#include <sys/types.h>

#include <string>

namespace gradwire {

// A scheduler signals every process of a job, and launchers pass the signal on as well. So one that
// follows the first within this time is a copy of it, and not a user who insists.
inline constexpr double kSignalCopySeconds = 1;

// From now on the first such signal is only noted, and a second ends the process. It never
// interrupts the calling thread, or one that this starts later.
void CatchStopSignals();
// The signal that has been noted, or 0.
int StopSignal();
// Whether all that has been noted is a SIGTERM that is not from AskToStop. That is how a scheduler
// takes one process away, where the other signals are meant for the whole job.
bool IsBeingTakenAway();

// From now on the first such signal ends the process, even if that is process 1 of a container,
// which the kernel would spare.
void EndOnStopSignals();

// From now on such a signal ends the process, with status 0, only if `sender` has sent it. That
// suits a helper whose parent needs it until a checkpoint is taken.
void ObeyStopSignalsOnlyFrom(pid_t sender);

// Sends SIGTERM in a way that CatchStopSignals never counts as a second signal.
void AskToStop(pid_t process);

// "SIGTERM".
std::string SignalName(int signal);

}  // namespace gradwire
