"""What every service needs in order to run: channels, keys, background tasks, folders and memory."""
