"""Tables as terminal reports and export text. Nothing here opens a database or a device."""
