"""`convchain run`: an artifact over photos, videos or arrays, with the results in files and folders."""
