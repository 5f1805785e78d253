expertd-files(5)

# NAME

expertd-files - the formats of the files that expertd stores

# DESCRIPTION

Each format has a version, which is now 1. Messages are those of
/usr/share/expertd/expertd.proto.

Profiles
	A profile consists of the line "expertd-profile 1", then the XXH3-64 hash of the
	rest in little-endian order, then a Profile message. In the daemon's state
	directory it is called _FINGERPRINT_.profile, and is saved every 10 seconds and
	when the model is closed. Only the daemon's owner can read it.

Pins
	_FINGERPRINT_.pins is the same, with "expertd-pins 1" and a Pins message. The
	daemon replaces both kinds of file atomically. It keeps a damaged one with the
	suffix .damaged, and leaves one of a later version untouched.

Lists of mirrors
	The first line is "# expertd-mirrors 1". Each further line has the real path of
	a model's file, a tab, and the copy's path.

Kept prompts
	These are llama-server's own files of its slots, named
	1-KEY-CHECKSUM-SLOT-TOKENS-MODEL.prompt. The checksum is an XXH3-64 hash that is
	seeded with the key. It covers the slot and the tokens, as two 32-bit numbers,
	and then the file.

Traces
	The first two lines are "# expertd-trace 1" and "# model=NAME layers=L
	experts=E top_k=K". Each visit to a layer with a router then has a line "TOKEN
	LAYER EXPERT...". For a batch, TOKEN is the number of its first token, the
	experts are those that any of its tokens chose, and a comment before it gives
	its size.

# FINGERPRINTS

A model's fingerprint is a hash of its catalog, of each file's size and first
64 KiB, and of the starts of four slices. It only names profiles and pins, and never
decides whether cached bytes are shared.

Two files can have the same fingerprint, so pins also record their file's inode and
path. Of the pins with its fingerprint, a model takes those that name its inode or its
path, and those whose file is gone. If the daemon may not look at the old path, it
cannot tell that the file is gone, and you must pin the model again.

# SEE ALSO

*expertctl*(1), *expertd*(8)
