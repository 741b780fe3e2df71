#!/usr/bin/env bash
# Usage: fresh_root.sh RELEASE [DEV_ARGUMENT...]
# Runs `./dev demo`, or else those arguments, on a clone of HEAD in a new Debian root that has only
# git and micromamba added. The root stays in dist/roots, and is used again until it is removed.
set -euo pipefail
release=${1:?name a release of Debian, such as bookworm or trixie}
shift
root=$PWD/dist/roots/$release

if [[ ! -e $root/complete ]]; then
  rm -rf "$root"
  mkdir -p "$root"
  unshare --mount debootstrap --variant=minbase --include=git,ca-certificates "$release" "$root" >/dev/null
  if command -v micromamba >/dev/null; then cp "$(command -v micromamba)" "$root/usr/local/bin"; fi
  touch "$root/complete"
fi
# How this machine reaches its packages.
cp /etc/{hosts,resolv.conf} "$root/etc"
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
cp -rT /usr/local/share/ca-certificates "$root/usr/local/share/ca-certificates"

rm -rf "$root/gradwire"
git clone -q . "$root/gradwire"
# shellcheck disable=SC2016
unshare --mount --pid --fork --kill-child sh -ec '
  mount -t proc proc "$0/proc"
  mount --rbind /dev "$0/dev"
  mount --rbind /sys "$0/sys"
  chroot "$0" env -i -C /gradwire HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin ./dev "$@"' \
  "$root" "${@:-demo}"
