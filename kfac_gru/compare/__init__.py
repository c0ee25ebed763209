"""Compare optimizers by the steps and seconds they need to reach a validation loss."""
