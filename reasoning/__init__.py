"""Where thinking starts and ends: formats, marker matching, phases and budgets. Plain Python."""
