"""Run and sweep directories: their records, discovery and the leaderboard."""
