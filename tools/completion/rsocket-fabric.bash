# Bash completion for rsocket-fabric(1).
# shellcheck shell=bash disable=SC2034 # _init_completion sets the variables.

_rsocket_fabric() {
	local cur prev words cword split
	_init_completion -s -n : || return

	case $prev in
	-b | --bind) _ip_addresses -a ;;
	-p | --port | -t | --time | -w | --wait) ;;
	*)
		[[ $cur == -* ]] || { _known_hosts_real -- "$cur" && return; }
		mapfile -t COMPREPLY < <(compgen -W '--port --bind --time --wait --help --version' -- "$cur")
		;;
	esac
} && complete -F _rsocket_fabric rsocket-fabric
