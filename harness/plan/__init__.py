"""What fits, how fast it would run and what a run would cost, all from shapes alone."""
