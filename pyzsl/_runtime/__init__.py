"""What any part may need of the process: its device, its files and its progress bars."""
