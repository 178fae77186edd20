// The user's marks, which the browser keeps. A mark replaces the correction that this audit was run with.
const data = JSON.parse(document.getElementById("gallery").textContent);
const STORAGE = `raydebias corrections of ${data.key}`;
for (const [at, image] of (data.toLabel?.images ?? []).entries()) data.images[`new-${at}`] = image;

// Maps, since a path may be any text.
const applied = new Map(data.applied);
const uncorrected = new Map(data.uncorrected);
const imagesByPath = new Map(Object.values(data.images).map(image => [image.path, image]));
let marks = new Map();
let heldBack = new Map(); // Marks of images that may have moved or gone.
let biasValues = [];
let saved = {}; // For each kind of file, its last download: {number, name, run, text}.
const undoable = [];

function changeOf(path) {
  return marks.get(path)?.change ?? applied.get(path) ?? {};
}

function isEmpty(change) {
  return !Object.values(change).some(Boolean);
}

// As the data has it, before any correction.
function ownState(path) {
  const image = imagesByPath.get(path);
  const [label, bias] = uncorrected.get(path) ?? [image?.label, image?.bias];
  return {label, bias};
}

function stateOf(path) {
  const own = ownState(path);
  const change = changeOf(path);
  return {...change, label: change.label || own.label, bias: change.bias || own.bias};
}

function corrections() {
  const paths = new Set([...applied.keys(), ...marks.keys()]);
  const ofTheData = [...paths].filter(path => !marks.get(path)?.isNew);
  return ofTheData.map(path => [path, changeOf(path)]).filter(([, change]) => !isEmpty(change));
}

// The corrections file rules over a mark that went into it, and over one whose row has changed since.
function isOverruled(path, mark) {
  if (mark.run === data.run || !data.corrected || mark.isNew) return false;
  return mark.saved || mark.replaces !== JSON.stringify(applied.get(path) ?? {});
}

function mayBeGone(path, mark) {
  return !mark.isNew && mark.listing !== data.listing && !imagesByPath.has(path) && !applied.has(path);
}

function restore() {
  const stored = JSON.parse(localStorage.getItem(STORAGE) ?? "{}");
  const standing = (stored.marks ?? []).filter(entry => !isOverruled(...entry));
  marks = new Map(standing.filter(entry => !mayBeGone(...entry)));
  heldBack = new Map(standing.filter(entry => mayBeGone(...entry)));
  biasValues = [...new Set([...(stored.biasValues ?? []), ...data.biasValues])];
  saved = stored.saved ?? {};
  refresh();
}

function store() {
  refresh();
  localStorage.setItem(STORAGE, JSON.stringify({marks: [...marks, ...heldBack], biasValues, saved}));
}

function replaceChange(path, change) {
  undoable.push([path, marks.get(path)]);
  const replaces = JSON.stringify(applied.get(path) ?? {});
  const isNew = imagesByPath.get(path)?.isNew;
  marks.set(path, {change, replaces, isNew, run: data.run, listing: data.listing, saved: false});
  store();
}

function mark(path, cells) {
  const change = {...changeOf(path), ...cells};
  if (change.label === ownState(path).label) delete change.label;
  replaceChange(path, change);
}

function toggled(path, column) {
  return {[column]: changeOf(path)[column] === "yes" ? "" : "yes"};
}

function setBias(path, typed) {
  // raydebias refuses values that differ only by case.
  const text = typed.trim();
  const bias = biasValues.find(value => value.toLowerCase() === text.toLowerCase()) ?? text;
  if (bias && !biasValues.includes(bias)) biasValues.push(bias);
  mark(path, {bias});
}

// Returns the path whose last change was taken back, if there was one.
function undoLast() {
  if (!undoable.length) return undefined;
  const [path, before] = undoable.pop();
  if (before) {
    marks.set(path, {...before, saved: false});
  } else {
    marks.delete(path);
  }
  // A mistyped word does not keep its key. Only the last one can go, so that no other word's key changes.
  const last = biasValues.at(-1);
  if (!data.biasValues.includes(last) && !corrections().some(([, change]) => change.bias === last)) biasValues.pop();
  store();
  return path;
}

function clearMarks() {
  undoable.length = 0;
  localStorage.setItem(STORAGE, JSON.stringify({saved}));
  restore();
}
