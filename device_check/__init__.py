"""`make device-check`: jaxgrad on the default device, against torch on that device, and its speed there."""
