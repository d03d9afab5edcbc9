#!/usr/bin/env bash
# Stands in for Slurm's commands on one node. A job is a file in $FAKE_SLURM that holds its pid.
set -eu
case $(basename "$0") in
sbatch)
    grep -q -- '--partition=absent' "$1" && { echo "invalid partition specified" >&2; exit 1; }
    script=$(mktemp) && cp "$1" "$script"
    last=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$script")
    export SLURM_JOB_ID=$$ SLURM_CPUS_PER_TASK=1
    for task in $(seq 0 "${last:-0}"); do
        export JOB=$$${last:+_$task}
        [ -z "$last" ] || export SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task
        touch "$FAKE_SLURM/$JOB" "$FAKE_SLURM/.again-$JOB"
        setsid -f bash -c 'cd "$2"; while rm "$FAKE_SLURM/.again-$JOB"; do bash "$1"; done
            rm "$FAKE_SLURM/$JOB"' - "$script" "$PWD" >/dev/null 2>&1
    done
    echo "Submitted batch job $$" ;;
srun)
    log=$(sed "s/%A_%a\|%j/$JOB/; s/%t/0/" <<<"$3") && shift 3
    echo $$ >"$FAKE_SLURM/$JOB"
    exec "$@" >>"$log" 2>&1 ;;
squeue) ls "$FAKE_SLURM" ;;
scontrol) touch "$FAKE_SLURM/.again-$2" ;;
scancel)
    signal=TERM
    [ $# = 1 ] || signal=${1#--signal=}
    kill -s "$signal" "$(cat "$FAKE_SLURM/${*: -1}")" ;;
esac
