// Fills the page, and connects its controls.
$("probe").append(...data.probes.map((probe, at) => new Option(probe.name, at)));
$("class").append(new Option("All", ""), ...data.classes.map((name, at) => new Option(name, at)));
$("label").append(...data.classes.map(name => new Option(name, name)));
$("to-mark").append(...data.toMark.map(row => card(row)));
for (const [typical, conflict] of data.pairs) {
  $("most").append(card(typical));
  $("few").append(card(conflict));
}
showSuspects();

$("probe").onchange = showSheets;
$("class").onchange = showSheets;
$("label").onchange = () => markCurrent({label: $("label").value});
$("bias").onfocus = () => $("bias").select(); // So that typing replaces the value.
$("exclude").onchange = () => markCurrent(toggled(currentPath(), "exclude"));
$("confirm").onclick = () => markCurrent(toggled(currentPath(), "confirm"));
$("undo").onclick = once(() => undo(current));
$("previous").onclick = () => moveByButton(-1);
$("next").onclick = () => moveByButton(1);
$("close").onclick = closeViewer;
$("viewer").oncancel = closeViewer;
$("controls").hidden = !data.editable;
for (const kind of ["mousedown", "click"]) $("viewer").addEventListener(kind, ignoreSecondClick, {capture: true});
document.addEventListener("keydown", onKey);
addEventListener("storage", restore);

if (data.editable) {
  $("save").onclick = save;
  $("clear").onclick = () => {
    if (confirm("Clear the marks made on this page?")) clearMarks();
  };
}
showSheets();
restore();
