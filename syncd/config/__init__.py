"""The settings, their sources and units, and the limits that follow from them."""
