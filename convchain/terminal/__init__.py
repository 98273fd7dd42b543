"""What the commands show and take: parameters, Rich output and the end of the process."""
