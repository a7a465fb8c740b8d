"""The parts from which native models are built."""
