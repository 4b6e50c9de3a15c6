"use strict";

const PNG_WIDTH = 2100;

function triggerDownload(url, fileName) {
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
}

for (const button of document.querySelectorAll("button[data-file]")) {
  button.addEventListener("click", () => {
    const image = button.closest("figure").querySelector("img");
    const fileName = button.dataset.file;
    if (fileName.endsWith(".svg")) return triggerDownload(image.src, fileName);
    const height = Math.round((PNG_WIDTH * image.naturalHeight) / image.naturalWidth);
    const canvas = Object.assign(document.createElement("canvas"), { width: PNG_WIDTH, height });
    canvas.getContext("2d").drawImage(image, 0, 0, PNG_WIDTH, height);
    canvas.toBlob((blob) => triggerDownload(URL.createObjectURL(blob), fileName));
  });
}

// Scroll explicitly: in an iframe populated by document.write, following a fragment link would unload the report.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  });
}
