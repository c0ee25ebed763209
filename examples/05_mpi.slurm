#!/bin/bash
# sbatch examples/05_mpi.slurm --text book.txt
#SBATCH --job-name=kfac-gru
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00

# Load your site's MPI here. "-m mpi4py" also ends the job if one rank calls sys.exit(1).
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
# "srun --mpi=list" shows the choices: Open MPI takes pmix, and MPICH pmi2.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  .venv/bin/python -m mpi4py examples/05_mpi.py \
  --hidden 512 --layers 2 --steps 2000 --checkpoint "kfac-$SLURM_JOB_ID.pt" "$@"
