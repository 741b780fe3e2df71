// What each of Gradwire's programs does first and last.

#pragma once

#include <string>

namespace gradwire {

// What a program's standard output carries. Closing it is an error only if it carries the result.
enum class Output { kProgress, kResult };

// Call it before any file is opened or any thread is started. From then on:
//  - A standard stream that was closed is held, so that no file gets its number.
//  - Running out of memory, threads or descriptors, and losing a mapped file, end the process with
//    an error that names `program` and the cause, and with status 1, in place of an abort.
//  - Writing past `ulimit -f` is an error of that write, in place of a signal.
void PrepareProcess(const std::string& program, Output output);

// Raises the limit on open files as far as the user may, for a program that talks to many peers.
void AllowAllDescriptors();
// Undoes that, in a child that is about to run another program.
void RestoreDescriptorLimit();

// Returns the exit status for `main`, given the program's own. Success becomes failure if standard
// output could not be written.
int FinishProcess(int status);

}  // namespace gradwire
