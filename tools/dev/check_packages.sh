#!/usr/bin/env bash
# Uses what `./dev package` made as a user would, outside the checkout.
set -euo pipefail
packages=$PWD/dist/packages
example=$PWD/examples/matrix_factorization.py
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

/usr/bin/python3 -m venv venv
venv/bin/pip install -q "$packages"/*.whl
tar xzf "$packages"/*.tar.gz

loaded=$(ldd "$scratch"/venv/lib/*/site-packages/gradwire/{_native.so,_bundle/bin/gradwire*} \
  "$scratch"/gradwire-*/bin/gradwire*)
foreign=$(grep ' => ' <<<"$loaded" | grep -vF "=> $scratch/" |
  grep -vE 'lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so' || true)
if [[ $foreign ]]; then
  printf 'FAIL: the packages load these from the system:\n%s\n' "$foreign" >&2
  exit 1
fi

cluster=(--pservers=2 --trainers=2)
env PATH="$scratch/venv/bin" gradwire launch "${cluster[@]}" -- python "$example"
env PATH="$scratch/venv/bin" gradwire compare "${cluster[@]}" --model=lenet --data=synthetic
env PATH= gradwire-*/bin/gradwire compare "${cluster[@]}" --model=lenet --data=synthetic
echo "PASS: the wheel and the tarball train by themselves"
