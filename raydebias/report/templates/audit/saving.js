// The files that the page saves, and the commands that name them.
const COLUMNS = ["label", "bias", "exclude", "confirm"];

function cell(text = "") {
  // A spreadsheet would run such text as a formula. raydebias takes the apostrophe off again.
  const guarded = text.replace(/^[=+\-@\t\r']/, "'$&");
  return /[",\n\r]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function csvText(rows) {
  return rows.map(row => `${row.map(cell).join(",")}\n`).join("");
}

function correctionsText() {
  const rows = corrections().map(([path, change]) => [path, ...COLUMNS.map(column => change[column])]);
  return csvText([["path", ...COLUMNS], ...rows]);
}

// Each save has a name of its own. A browser would rename a second download, and the commands would name the first.
function download(key, usualName, firstNumber, text) {
  const number = Math.max((saved[key]?.number ?? 0) + 1, firstNumber);
  const name = number > 1 ? usualName.replace(".", `-${number}.`) : usualName;
  // Python spells each byte of a file's name that is not UTF-8 as a lone surrogate. It is saved as that byte.
  const pieces = text.split(/([\udc80-\udcff])/u);
  const parts = pieces.map((piece, at) => (at % 2 ? Uint8Array.of(piece.charCodeAt(0) - 0xdc00) : piece));
  element("a", {href: URL.createObjectURL(new Blob(parts)), download: name}).click();
  saved[key] = {number, name, run: data.run, text};
  store();
}

function save() {
  for (const mark of marks.values()) mark.saved = true;
  download("corrections", "corrections.csv", data.firstSave, correctionsText());
}

// What this audit's page has saved. A later audit was run with the files that it names.
function savedHere(key) {
  return saved[key]?.run === data.run ? saved[key] : undefined;
}

function describeSaved(file, text) {
  if (file.text !== text) return `Some changes are unsaved: they are not in ${file.name}, which the commands name. Save again.`;
  return `Saved as ${file.name}. Move it to the folder where you run raydebias. The commands on this page now name it.`;
}

function showSaved() {
  const file = savedHere("corrections");
  $("saved").hidden = !file;
  if (!file) return;
  $("saved").textContent = describeSaved(file, correctionsText());
  nameInCommands("#commands, #kinds-commands, #labels-command, .steps pre", "corrections", file.name);
}

function nameInCommands(blocks, key, name) {
  const setting = new RegExp(` --set (data\\.${key}=\\S*|('data\\.${key}=[^']*')("'"'[^']*')*)`);
  for (const block of document.querySelectorAll(blocks)) {
    const lines = block.textContent.split("\n").map(line => line.replace(setting, ""));
    block.textContent = lines.map(line => `${line} --set data.${key}=${name}`).join("\n");
  }
}
