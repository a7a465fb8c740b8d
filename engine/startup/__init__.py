"""From settings to an engine core that is loaded, sized, warmed up and checked."""
