"""What touches the device in a step: uploads, graphs, forward passes and sampling."""
