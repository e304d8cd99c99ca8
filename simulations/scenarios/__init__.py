"""The data of virtual sites: built in, or dealt from the user's files."""
