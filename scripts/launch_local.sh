#!/usr/bin/env bash
# Runs `p2p-gnb local ARGS`. Given no data, it trains on iris with the peers.yaml at the root.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

extra=
data=(--dataset iris)
config=(--config "$root/peers.yaml")
for argument in "$@"; do
    case "${argument%%=*}" in
        --data | --site | --dataset) data=() config=() ;;
        --config | --peers) config=() ;;  # the example lists five peers
    esac
    [ "${argument#--analysis=}" != trees ] || extra=trees
done
ensure_venv $extra
exec "$venv/bin/python" -m p2p_gnb local ${data[@]+"${data[@]}"} ${config[@]+"${config[@]}"} "$@"
