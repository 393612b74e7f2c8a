#!/bin/sh
# One call that works and one that the sandbox stops, in a folder that is deleted afterwards.
set -eu
dshgate=${1:-dshgate}
demo=$(mktemp -d)
trap 'chmod -R u+w "$demo"; rm -rf "$demo"' EXIT
export DSHGATE_HOME="$demo/state"
unset DSHGATE_POLICY DSHGATE_TRUST
mkdir "$demo/agent"
cd "$demo/agent"

show_call() {
    printf "\n\$ dshgate call example_read '%s'\n" "$1"
    "$dshgate" call example_read "$1"
}

"$dshgate" init > "$demo/init.log" 2>&1 || { cat "$demo/init.log" >&2; exit 1; }
echo "my private notes" > private.txt
echo "The example plugin reads whatever path it is given. Its policy grants ./workspace and nothing else."
show_call '{"path": "hello.txt"}'
if show_call '{"path": "../private.txt"}'; then
    echo "The sandbox did not stop that call." >&2
    exit 1
fi
printf '\nThe file exists, but not inside the sandbox.\n'
