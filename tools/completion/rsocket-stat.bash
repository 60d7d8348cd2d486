# Bash completion for rsocket-stat(1).
# shellcheck shell=bash disable=SC2034 # _init_completion sets the variables.

_rsocket_stat() {
	local cur prev words cword split
	local choices='--pid --watch --count --json --prometheus --off --on --all --help --version'
	_init_completion -s || return

	case $prev in
	-p | --pid) choices=$(grep -ls /librspreload.so /proc/[0-9]*/maps | cut -d/ -f3) ;;
	-c | --count) return ;;
	esac
	mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$cur")
} && complete -F _rsocket_stat rsocket-stat
