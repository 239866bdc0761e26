"""OpenSpiel's searches and its exploitability, on our games and policies."""
