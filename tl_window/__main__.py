from tl_window.cli import app

app(prog_name="tl-window")
