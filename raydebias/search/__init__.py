"""From a plan to finished studies: Optuna, Ray Tune and the final runs."""
