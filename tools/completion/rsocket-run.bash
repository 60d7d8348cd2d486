# Bash completion for rsocket-run(1).
# shellcheck shell=bash disable=SC2034 # _init_completion sets the variables.

_rsocket_run() {
	local cur prev words cword split choices i
	_init_completion -s || return

	for ((i = 1; i <= COMP_CWORD; i++)); do
		case ${COMP_WORDS[i]} in
		--handshake | --via | --promote-after | --config-dir | --rendezvous-dir | --log-file)
			[[ ${COMP_WORDS[++i]:-} != = ]] || ((++i))
			;;
		-*) ;;
		*)
			_command_offset "$i"
			return
			;;
		esac
	done

	case $prev in
	--handshake) choices='auto native' ;;
	--via) choices='shm,rdma shm rdma none' ;;
	--promote-after) return ;;
	--config-dir | --rendezvous-dir) _filedir -d; return ;;
	--log-file) _filedir; return ;;
	*)
		choices='--handshake --via --require --promote-after --config-dir -v -vv --log-file --stats
			--rendezvous-dir --check --help --version'
		;;
	esac
	mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$cur")
} && complete -F _rsocket_run rsocket-run
