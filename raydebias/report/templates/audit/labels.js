// Labels for the images to compare. They are marks like the others, and are saved in a file of their own.
function labelledRows() {
  const {table, images} = data.toLabel;
  const rows = table.map((row, at) => {
    const state = images[at] ? stateOf(images[at].path) : row;
    const label = state.exclude === "yes" ? "" : state.label;
    return {...row, label, path: `${$("labels-command").dataset.folder}/${row.path}`};
  });
  return rows.filter(row => row.label);
}

function labelsText() {
  const {columns} = data.toLabel;
  return csvText([columns, ...labelledRows().map(row => columns.map(column => row[column]))]);
}

function showLabels() {
  const file = savedHere("labels");
  const state = file ? describeSaved(file, labelsText()) : "";
  $("labels-state").textContent = `Labelled: ${labelledRows().length}. ${state}`;
  if (file) nameInCommands("#labels-command", "target_images", file.name);
}

function markClass(card, label) {
  mark(imageOf(card).path, {label});
  move(card, 1);
}

if (data.toLabel) {
  $("to-label").append(...data.toLabel.images.map((_, at) => card(`new-${at}`)));
  $("save-labels").onclick = () => download("labels", "target-labels.csv", data.firstLabelsSave, labelsText());
}
