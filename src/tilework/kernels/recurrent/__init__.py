"""Recurrent layers that step through time inside one kernel."""
