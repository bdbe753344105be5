# shellcheck shell=bash
# Completion for the pinwatch command. Options come from its own --help.

_pinwatch() {
  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} index choices=
  COMPREPLY=()
  for ((index = 2; index < COMP_CWORD; ++index)); do
    [[ ${COMP_WORDS[index]} == -- ]] || continue
    if ((index == COMP_CWORD - 1)); then mapfile -t COMPREPLY < <(compgen -c -- "$word"); fi
    return
  done
  case $COMP_CWORD:$previous:$word in
    1:*) choices='run attach report top doctor selftest --help --version' ;;
    *:--protect:*) choices='revoke odp report' ;;
    *:--require:*) choices='none hooks kernel both module' ;;
    *:--adapters:*) choices='all none libfabric ucx openmpi ummunotify' ;;
    *:--cause:*) choices='unmapped replaced discarded moved freed requested' ;;
    *:*:-*) choices=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+' | sort -u) ;;
    *:attach:*) choices=$(grep -ls /libpinwatch.so /proc/[0-9]*/maps | cut -d/ -f3) ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _pinwatch pinwatch
