"""Changes to other libraries, where they do not know the device."""
