export function watchDenials() {}
