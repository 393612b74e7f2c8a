"""The trusted core: builds a jail from a plain spec and runs one program in it.

Read in this order: spec, launcher, init, mounts, network, landlock, seccomp. These run in the launcher,
a small process that is forked for every jail, so they import little and never hold a secret.
`process`, `client` and `cures` are the gateway's side.
"""
