"""What readers, models and commands share: files, pixel values, progress bars and optional packages."""
