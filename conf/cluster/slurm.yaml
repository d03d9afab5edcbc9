# Submit to Slurm, wait for the result, and requeue from the checkpoint at the time limit.
partition: null
time: 24h
account: null
gpus: null
cpus: null
memory: null
grace: 120s
options: []
wait: true
