"use strict";
{
  const dialog = document.getElementById("enlarged");

  for (const figure of document.querySelectorAll("figure:has(> button)")) {
    figure.querySelector("button").onclick = () => {
      dialog.querySelector("img").src = figure.querySelector("img").src;
      dialog.querySelector("p").textContent = [figure.title, figure.dataset.caption].filter(Boolean).join(" · ");
      dialog.showModal();
    };
  }

  dialog.onclick = event => {
    // The second click of a double-click would close it again.
    if (event.detail < 2) dialog.close();
  };
}
