// The kinds of patch that count as the subject. The browser keeps the choice, as it keeps the marks.
const kindsFile = JSON.parse($("kinds-file").textContent);
const kinds = [...document.querySelectorAll(".kind")];
const KINDS_STORAGE = `raydebias patch kinds of ${data.key}`;

function keptKinds() {
  return kinds.filter(kind => kind.ariaPressed === "true").map(kind => Number(kind.value));
}

function kindsText() {
  return JSON.stringify({...kindsFile, keep: keptKinds()}, null, 1);
}

function showKinds() {
  const count = keptKinds().length;
  const file = savedHere("kinds");
  $("save-kinds").disabled = count === 0;
  $("kinds-tally").textContent = count ? `${count} of ${kinds.length} kept.` : "Keep at least one.";
  $("kinds-saved").hidden = !file;
  if (!file) return;
  $("kinds-state").textContent = describeSaved(file, kindsText());
  nameInCommands("#kinds-commands", "patch_kinds", file.name);
}

// A choice holds only for the kinds, and the audit's own choice, that it was made on.
const chosen = JSON.parse(localStorage.getItem(KINDS_STORAGE));
for (const kind of kinds) {
  if (chosen?.on === $("kinds-file").dataset.digest) kind.ariaPressed = chosen.keep.includes(Number(kind.value));
  kind.onclick = () => {
    kind.ariaPressed = kind.ariaPressed !== "true";
    localStorage.setItem(KINDS_STORAGE, JSON.stringify({on: $("kinds-file").dataset.digest, keep: keptKinds()}));
    showKinds();
  };
}

$("save-kinds").onclick = () => {
  download("kinds", "patch-kinds.json", data.firstKindsSave, kindsText());
  showKinds();
};
showKinds();
