"""Gate equations: for each kind of recurrent layer, from a sweep to its matrices' rows."""
