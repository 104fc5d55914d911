"""AUCs, intervals, knees, verdicts and power: arrays in, numbers out, no I/O."""
