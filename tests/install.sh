#!/bin/sh
# A wheel built from an sdist, and an install from git, must each work outside the checkout with no Node on PATH.
set -eu
python=$1
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir bin
for program in chmod env git mkdir mktemp rm cat sh uname; do ln -s "$(command -v $program)" bin/; done

try() {
    "$python" -m venv "$1"
    PATH="$scratch/bin" "$1/bin/pip" --quiet --disable-pip-version-check install "$2"
    PATH="$scratch/bin" sh "$checkout/examples/demo.sh" "$scratch/$1/bin/dshgate" > "$1.log" 2>&1 || { cat "$1.log"; exit 1; }
    echo "installed from $1: the demo works"
}

try git "git+file://$checkout"
git/bin/pip --quiet --disable-pip-version-check install build
git clone --quiet "$checkout" source
PATH="$scratch/bin" git/bin/python -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
try wheel dist/*.whl
