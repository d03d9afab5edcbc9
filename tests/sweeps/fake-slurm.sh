#!/usr/bin/env bash
# Stands in for Slurm's commands. A job is a file in $FAKE_SLURM that holds its first node's pid.
set -eu
start_node() {
    local warm=$FAKE_SLURM/.warm/$JOB-$SLURM_NODEID log=$1 && shift
    [ -d "$FAKE_SLURM/.warm" ] || exec "$@" >>"$log" 2>&1
    # See warm_nodes.py.
    { printf '%s\0' "$PWD" "$log" "$*"; env -0; } >"$warm" && mv "$warm" "$warm.request"
    until [ -s "$warm.code" ]; do sleep 0.1; kill -0 "$FAKE_SLURM_OWNER"; done
    exit "$(cat "$warm.code")"
}
declare -A options
set_option() {
    local name=${1%%=*}
    options[${name#--}]=${1#*=}
}
# Another cluster's queue is a folder of its own. Of several, sbatch takes the first.
use_cluster() {
    [ -z "$1" ] || { export QUEUE=$FAKE_SLURM/.cluster-${1%%,*} && mkdir -p "$QUEUE"; }
}
command=$(basename "$0")
export QUEUE=${QUEUE:-$FAKE_SLURM}
if [[ $command == squeue || $command == scancel || $command == scontrol ]]; then
    for argument; do [[ $argument != --* ]] || set_option "$argument"; done
    use_cluster "${options[clusters]:-${SLURM_CLUSTERS:-}}"
fi
case $command in
sbatch)
    script=$(mktemp) && cp "${*: -1}" "$script"
    # Variables beat the script, and the command line beats both.
    while read -r _ option; do set_option "$option"; done < <(grep '^#SBATCH' "$script")
    for pair in SBATCH_{PARTITION:partition,ACCOUNT:account,TIMELIMIT:time,SIGNAL:signal,QOS:qos} \
        SBATCH_{GRES:gres,GPUS:gpus,WCKEY:wckey,ARRAY_INX:array} {SBATCH,SLURM}_CLUSTERS:clusters; do
        variable=${pair%:*}
        [ -z "${!variable:-}" ] || options[${pair#*:}]=${!variable}
    done
    for option in "${@:1:$#-1}"; do set_option "$option"; done
    [ "${options[partition]:-}" != absent ] || { echo "invalid partition specified" >&2; exit 1; }
    for name in "${!options[@]}"; do echo "$name=${options[$name]}"; done >"$FAKE_SLURM/.options-$$"
    clusters=${options[clusters]:-} array=${options[array]:-}
    use_cluster "$clusters"
    last=${array#0-} && last=${last%\%*}
    # The job inherits every other variable, also those of a job that has submitted it.
    export SLURM_JOB_ID=$$ SLURM_CPUS_PER_TASK=1 SLURM_JOB_NODELIST=localhost
    export SLURM_JOB_NUM_NODES=${options[nodes]}
    [ -z "${options[mem]:-}" ] || export SLURM_MEM_PER_NODE=${options[mem]}
    for task in $(seq 0 "${last:-0}"); do
        export JOB=$$${last:+_$task}
        [ -z "$last" ] || export SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task
        touch "$QUEUE/$JOB" "$FAKE_SLURM/.again-$JOB"
        [ -z "${options[hold]:-}" ] || continue
        setsid -f bash -c 'cd "$2"
            while rm "$FAKE_SLURM/.again-$JOB"; do bash "$1"; echo $? >"$FAKE_SLURM/.exit-$JOB"; done
            rm "$QUEUE/$JOB"' - "$script" "$PWD" >/dev/null 2>&1
    done
    echo "Submitted batch job $$${clusters:+ on cluster ${clusters%%,*}}" ;;
srun)
    log=$(sed "s/%A_%a\|%j/$JOB/" <<<"$3") && shift 3
    if [[ -n ${SLURM_MEM_PER_CPU:-} && -n ${SLURM_MEM_PER_NODE:-} ]]; then
        echo "SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive." \
            >>"${log/\%t/0}"
        exit 1
    fi
    while [[ $1 == --* ]]; do shift; done
    for node in $(seq 0 $((SLURM_JOB_NUM_NODES - 1))); do
        SLURM_NODEID=$node SLURM_PROCID=$node start_node "${log/\%t/$node}" "$@" &
        pids+=($!)
    done
    echo "${pids[0]}" >"$QUEUE/$JOB"
    for pid in "${pids[@]}"; do wait "$pid" || code=$?; done
    exit "${code:-0}" ;;
squeue)
    echo >>"$FAKE_SLURM/.asked"
    # As if every partition were hidden.
    [[ " $* " != *" --all "* || -n ${SQUEUE_PARTITION:-} ]] || ls "$QUEUE" ;;
scontrol)
    case $1 in
    requeue) touch "$FAKE_SLURM/.again-$2" ;;
    show) echo "ExitCode=$(cat "$FAKE_SLURM/.exit-$3"):0" ;;
    esac ;;
scancel)
    signal=${options[signal]:-TERM}
    job=$QUEUE/${*: -1}
    if [ ! -s "$job" ]; then rm -f "$job"
    elif [ "${options[state]:-}" != PENDING ]; then kill -s "$signal" "$(cat "$job")"; fi ;;
esac
