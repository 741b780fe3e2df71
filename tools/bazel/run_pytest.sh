#!/bin/sh
# Usage: run_pytest.sh PYTHON TEST_FILE [PYTEST_ARGUMENT ...], from a test's runfiles.
python=$1
shift
exec "$python" -B -m pytest -p no:cacheprovider --basetemp="$TEST_TMPDIR/pytest" \
  --junitxml="$XML_OUTPUT_FILE" ${TESTBRIDGE_TEST_ONLY:+-k "$TESTBRIDGE_TEST_ONLY"} "$@"
