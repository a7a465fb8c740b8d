"""Ways to guess the next tokens. A guess can change the speed and nothing else."""
