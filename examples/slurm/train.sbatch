#!/usr/bin/env bash
# Usage: sbatch [OPTION...] train.sbatch CONFIG COMMAND...
# Serves the datasets of CONFIG on each node of the job, and then runs COMMAND once for each task.
# Submit it from a folder that all nodes share. docs/slurm.md has the rest.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: sbatch [OPTION...] train.sbatch CONFIG COMMAND..." >&2
  exit 2
fi
config=$1
shift

# Prints one line: the address of the server whose output it reads, or "failed".
announce() {
  if read -r line; then echo "$(uname -n):${line##*:}"; else echo failed; fi
  cat >/dev/null
}

# Runs on each node, until its input ends. The kernel picks the port, so two jobs can share a node.
replica() {
  # `sbatch --signal` warns every step of the time limit, but only the trainers have to act.
  trap '' USR1 USR2
  exec 3> >(announce)
  shardfeed serve --config "$1" --listen 0.0.0.0:0 >&3 &
  exec 3>&-
  cat >/dev/null
  kill $! 2>/dev/null
  wait $!
}

# Runs for each task. shardfeed and torch.distributed read these variables, not Slurm's.
trainer() {
  # Slurm signals every process of a task, so this shell only has to outlive the command.
  trap : USR1 USR2
  trap 'terminated=yes' TERM
  local terminated=no
  RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID "$@" && return
  local status=$?
  # srun exits with the highest status. When one trainer fails, Slurm terminates the others, and
  # their 143 would hide the status of the one that failed.
  if [ $terminated = yes ]; then return 1; else return $status; fi
}

# The replicas are stopped by ending their input. A signal through Slurm would reach their workers
# too, and Slurm would report the step as cancelled.
finish() {
  if [ -n "${replicas_input:-}" ]; then
    kill "$replicas_input" 2>/dev/null || true
    cat <&4 >/dev/null || true
  fi
  rm -f "$SHARDFEED_TOKEN_FILE"
}

# mktemp makes a file that only its owner can read. Servers and trainers both look at this variable.
SHARDFEED_TOKEN_FILE=$(mktemp "$PWD/.shardfeed-token-$SLURM_JOB_ID.XXXXXX")
export SHARDFEED_TOKEN_FILE
trap finish EXIT
head -c 33 /dev/urandom | base64 >"$SHARDFEED_TOKEN_FILE"

# A replica may use all that the job has on its node. If one dies, the others carry on.
nodes=$SLURM_JOB_NUM_NODES
exec 3< <(exec sleep infinity)
replicas_input=$!
exec 4< <(exec srun --job-name=shardfeed --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 \
  --overlap --whole --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=0 \
  bash -c "$(declare -f announce replica); replica \"\$@\"" replica "$config" <&3)

addresses=()
while [ ${#addresses[@]} -lt "$nodes" ]; do
  if ! read -r address <&4 || [ "$address" = failed ]; then
    echo "train.sbatch: a replica could not start, so no trainer was started" >&2
    exit 1
  fi
  addresses+=("$address")
done
export FEED_ADDRESSES=${addresses[*]}
echo "replicas: $FEED_ADDRESSES"
echo "token file: $SHARDFEED_TOKEN_FILE"

# This script runs on the job's first node, as rank 0 does.
MASTER_ADDR=$(uname -n)
MASTER_PORT=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
export MASTER_ADDR MASTER_PORT

# The exit status of this last command is the job's.
srun --overlap --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c "$(declare -f trainer); trainer \"\$@\"" trainer "$@"
