#!/usr/bin/env bash
# Checks view_change.pml with SPIN. The protocol must pass a full search, and each of the model's
# switches must lead to a violation, which shows that the assertions can fail.
#
# Usage: check.sh [SWITCH]. With a switch, it prints the actions that lead to that violation.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")/view_change.pml" "$work"
cd "$work"

# Usage: search OPTIMIZATION [SPIN_OPTION...]. Leaves the verifier's output in the file `log`.
# Every action touches shared variables, so partial order reduction would gain nothing.
search() {
  rm -f ./*.trail
  spin "${@:2}" -a view_change.pml
  gcc "$1" -w -DSAFETY -DNOREDUCE -DMEMLIM=2000 -o pan pan.c
  ./pan -n -w24 >log
}

# Usage: pass NAME RESULT
pass() {
  printf 'ok  %-36s %8d states  %s\n' "$1" "$(awk '/states, stored/ { print $1 }' log)" "$2"
}

fail() {
  cat log
  echo "FAIL: $1" >&2
  exit 1
}

print_trace() {
  spin "$@" -t -T view_change.pml | sed '/ is newer than /d; /^spin: trail ends/,$d'
}

# The verifier exits with 0 whatever it finds, even if it has run out of memory or depth.
expect_no_violation() {
  search -O1
  if [[ -e view_change.pml.trail ]]; then print_trace; fi
  if ! grep -q 'errors: 0$' log; then fail "the protocol has a violation"; fi
  if grep -qE 'not completed|too small' log; then fail "the search was not exhaustive"; fi
  pass protocol "no violation"
}

# Usage: expect_violation SWITCH TEXT RESULT, where TEXT is part of the assertion that must fail.
expect_violation() {
  search -O0 "-D$1"
  if ! grep 'assertion violated' log | grep -qF "$2"; then fail "$1 did not show that $3"; fi
  pass "$1" "$3"
}

if (($# > 0)); then
  search -O0 "-D$1"
  print_trace "-D$1"
  exit
fi

expect_no_violation
expect_violation FIND_STEP_AFTER_RIVALS were_split "a step completes after rivals resize"
expect_violation FIND_REPORTS_WITH_NO_COMMON_VERSION '.oldest<=' "two reports share no version"
expect_violation BUG_OPEN_IGNORES_MEMBERS sent_to "a process outside the view commits"
expect_violation BUG_COMMIT_FROM_REPLACED '.view==' "a commit counts in another view"
expect_violation BUG_ACTIVATE_BEFORE_ALL_OPEN '==complete' "a view begins below a complete step"
expect_violation BUG_STEP_AFTER_ONE_ANSWER '.oldest>' "no version can be served by all"
expect_violation BUG_APPLY_AGAIN '.applied+1' "a step is applied twice"
